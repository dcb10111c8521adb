"""`python -m marginboost`."""

from marginboost.cli import main

main()
