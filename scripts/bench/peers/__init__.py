"""The programs that qdist is compared with, and the inputs that they need."""
