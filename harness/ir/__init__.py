"""A small typed IR in three-address form. Every statement remembers the user's file and line."""
