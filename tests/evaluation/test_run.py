from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.config.records import RecordSettings
from resnet.evaluation.run import evaluate
from resnet.model.network import Network
from resnet.model.variables import initial_weights
from resnet.records import find_splits, open_dataset


def test_on_batch_sees_every_batch_and_can_end_the_loop(shapes):
    spec = ModelSpec(depth=18, width=2, class_num=8, image_size=16)
    network = Network(spec, initial_weights(spec, 0))
    dataset = open_dataset(find_splits(shapes)[1], RecordSettings(), World())
    sizes = []
    whole = evaluate(network, dataset, World(), 8, on_batch=lambda logits, batch: sizes.append(len(logits)))
    assert (sizes, whole.scores.summary["images"], whole.bad) == ([8, 8, 5], 21, {})
    assert evaluate(network, dataset, World(), 8, on_batch=lambda logits, batch: True).scores.summary["images"] == 8
