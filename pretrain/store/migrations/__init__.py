"""From the records of earlier releases to today's. Each migration is a pure function that is applied at load.

No code outside `store` knows that earlier formats exist.
"""
