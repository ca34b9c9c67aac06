"""Guesses at good placements. Nothing here needs to be right: legality has the last word."""
