"""What goes wrong around fork(), one kind at a time, each in a fresh interpreter."""

# For programs that fork with a second thread alive, which Python rightly warns about.
THREADED = {"PYTHONWARNINGS": "ignore:This process:DeprecationWarning"}
