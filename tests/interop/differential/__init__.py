"""Cases that run unchanged on either implementation. `python -m differential FILE` saves them."""
