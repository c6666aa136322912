"""Every private name of another library that this package uses. An upgrade of one can break us only here.

Each module says which releases it was tried with, and tests/tooling/test_compat.py tests each name.
"""
