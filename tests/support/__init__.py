"""What the tests share. Nothing here uses the code under test, except by running the program."""
