"""A page about a ledger: one file, with no script, that asks the network for nothing.

`contents.gather` reads the ledger and `page.render` draws it. Verification's processes import
`tally`, so nothing is imported here that would slow their start.
"""
