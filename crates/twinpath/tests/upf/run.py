"""Usage: run.py MODULE FUNCTION. Started by main.rs, in the UPF's namespace."""

import importlib
import logging
import sys

logging.getLogger("scapy").setLevel(logging.ERROR)
getattr(importlib.import_module(sys.argv[1]), sys.argv[2])()
