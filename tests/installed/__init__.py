"""Tests of the packages as a user gets them: built, installed by pip, run in a new process."""
