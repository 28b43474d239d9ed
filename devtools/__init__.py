"""What the sessions of noxfile.py share, and the commands that the release workflow runs."""
