"""Finding devices, leasing them, and the worker process that runs whatever touches one."""
