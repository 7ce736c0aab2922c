"""ipamgc, looking at the chart's ConfigMap more often.

That would hide a write after a revert. tests/operator/test_managed_config.py rules that out.
"""

from ipamgc.cli.main import main
from ipamgc.operator import live_config

if __name__ == "__main__":
    live_config._MANAGED_REREAD_SECONDS = 0.3
    main(prog_name="ipamgc")
