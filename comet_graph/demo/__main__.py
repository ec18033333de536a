from comet_graph.demo import run

if __name__ == "__main__":
    run()
