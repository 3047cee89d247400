"""Only cli/doctor.py imports from here. Remove this file once it imports from datasets.py."""

from restorers.data.datasets import data_root

__all__ = ["data_root"]
