"""A TL-style training loop on the flat API alone: a two-layer classifier learns generated spirals.

As in TL's compiled code, every tensor is freed by hand, so the counters balance at the end.
"""

import argparse
import math

from tljax import ffi

CLASSES, POINTS, HIDDEN = 3, 64, 32


def spirals():
    """Points along one arm for each class, and their labels."""
    points, labels = [], []
    for label in range(CLASSES):
        for i in range(POINTS):
            radius = (i + 4) / POINTS
            angle = 2 * math.pi * label / CLASSES + 3 * radius
            points += [radius * math.cos(angle), radius * math.sin(angle)]
            labels.append(label)
    return ffi.tl_cuda_new(points, 2, [len(labels), 2]), ffi.tl_cuda_from_i64(labels, len(labels))


def layer(inputs, outputs):
    """A weight and a bias."""
    weight = ffi.tl_cuda_randn(2, [inputs, outputs], False)
    ffi.tl_cuda_mul_assign_scalar_f32(weight, inputs**-0.5)
    ffi.tl_cuda_enable_grad(weight)
    return [weight, ffi.tl_cuda_zeros(1, [outputs], True)]


def step(parameters, x, labels, lr):
    """One step of gradient descent, in place. The caller frees the loss that it returns."""
    w1, b1, w2, b2 = parameters
    product1 = ffi.tl_cuda_matmul(x, w1)
    shifted = ffi.tl_cuda_add(product1, b1)
    hidden = ffi.tl_cuda_relu(shifted)
    product2 = ffi.tl_cuda_matmul(hidden, w2)
    logits = ffi.tl_cuda_add(product2, b2)
    loss = ffi.tl_cuda_cross_entropy(logits, labels)
    for temporary in (product1, shifted, hidden, product2, logits):
        ffi.tl_cuda_free(temporary)  # The tape holds what backward needs.

    ffi.tl_cuda_backward(loss)
    for parameter in parameters:
        change = ffi.tl_cuda_grad(parameter)
        ffi.tl_cuda_mul_assign_scalar_f32(change, lr)
        ffi.tl_cuda_sub_assign(parameter, change)
        ffi.tl_cuda_enable_grad(parameter)  # The update erased it.
        ffi.tl_cuda_free(change)
    return loss


def train(steps, step=step):
    """The loss at each step."""
    ffi.seed(0)
    x, labels = spirals()
    parameters = layer(2, HIDDEN) + layer(HIDDEN, CLASSES)
    losses = []
    for i in range(steps):
        loss = step(parameters, x, labels, 1.0 - 0.5 * i / steps)
        losses.append(ffi.tl_cuda_item(loss))
        ffi.tl_cuda_free(loss)
    for tensor in (x, labels, *parameters):
        ffi.tl_cuda_free(tensor)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--jit", action="store_true", help="compile the step with ffi.jit")
    arguments = parser.parse_args()
    with ffi.strict():
        losses = train(arguments.steps, ffi.jit(step) if arguments.jit else step)
    for i, loss in enumerate(losses, 1):
        if i in (1, len(losses)) or i % 100 == 0:
            print(f"step {i:4}  loss {loss:.4f}")
    print(ffi.counters())


if __name__ == "__main__":
    main()
