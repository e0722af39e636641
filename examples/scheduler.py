"""ggml's simple-backend example: describe a product with no data, then let a scheduler compute it."""

import logging

from tljax import graph


def main() -> None:
    best = graph.best_backend()
    print(f"backend: {best.name}")

    a, b = graph.tensor((4, 2), name="a"), graph.tensor((3, 2), name="b")
    product = graph.mul_mat(a, b)

    with graph.Scheduler([best, graph.backend("cpu")]) as sched:
        sched.allocate(graph.build(product))
        sched.set(a, [[2, 8], [5, 1], [4, 2], [8, 6]])
        sched.set(b, [[10, 5], [9, 9], [5, 4]])
        sched.compute()
        for row in sched.get(product):
            print(*(f"{value:g}" for value in row))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tljax.graph").setLevel(logging.INFO)
    main()
