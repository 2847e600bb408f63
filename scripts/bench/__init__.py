"""qdist's benchmark. Start it with scripts/bench.sh."""
