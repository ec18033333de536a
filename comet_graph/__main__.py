"""`python -m comet_graph`, which is also how torchrun starts the command line."""

from comet_graph.cli import main

if __name__ == "__main__":
    main(prog_name="comet-graph")
