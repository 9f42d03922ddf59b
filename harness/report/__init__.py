"""What a run leaves for people to read: Allure results, benchmark baselines, and the nightly's summary and history."""
