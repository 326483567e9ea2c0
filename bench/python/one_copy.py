"""Measures shared models, datasets and broadcasts, and prints Markdown tables."""

import argparse
import os

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}

import broadcasts
import shared_lists
import shared_models
from reports import own_broker

TABLES = {
    "memory": shared_models.print_memory,
    "ready": shared_models.print_ready,
    "attach": shared_models.print_attach,
    "records": shared_lists.print_table,
    "broadcast": broadcasts.print_table,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=TABLES, help="print only this one")
    table = parser.parse_args().table
    for name in [table] if table else TABLES:
        with own_broker():
            TABLES[name]()
