# The simulator cannot be unloaded, so test_devices.py runs these in a process of their own.
collect_ignore = ["on_device"]
