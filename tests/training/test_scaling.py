import pytest

from resnet.training.bench import batch_for_target


def cluster(batch, hidden_share):
    """10 ms and 5 ms an image of computation, and an allreduce of 40 ms."""
    compute = 0.01 + 0.005 * batch
    return compute, compute + max(0, 0.04 - hidden_share * compute)


@pytest.mark.parametrize("hidden_share", [0, 0.3, 0.6])
def test_the_advised_batch_is_the_smallest_that_reaches_the_target(hidden_share):
    compute, together = cluster(4, hidden_share)
    advised = batch_for_target({4: compute, 2: cluster(2, 0)[0]}, 4, 0.04, together, accumulation_steps=1)
    before, at = (cluster(batch, hidden_share) for batch in (advised - 2, advised))
    assert before[0] / before[1] < 0.9 <= at[0] / at[1] + 1e-9


def test_noise_gives_no_absurd_advice():
    assert batch_for_target({4: 1.0, 2: 0.5}, 4, 0.3, 1.05, accumulation_steps=1) == 4
    assert 4 < batch_for_target({4: 1.0, 2: 1.1}, 4, 0.1, 1.2, accumulation_steps=1) < 40
