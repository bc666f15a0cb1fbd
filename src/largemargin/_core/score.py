"""Setting up the rivals op for the classes that one weight holds, or a sample of them."""

from torch import Tensor

from largemargin._checks import check_class_values, check_device
from largemargin._core.batch import Batch
from largemargin._core.options import Options
from largemargin._core.sample import sample_problem
from largemargin._core.tail import State
from largemargin.ops.precision import working_dtype
from largemargin.ops.rivals.contract import Problem, Spec


def problem_for(
    batch: Batch, weight: Tensor, first_class: int, options: Options, state: State, spec: Spec
) -> tuple[Problem, Spec]:
    """Return what to score. The batch's labels count from ``first_class``, as the weight does."""
    weights = state.class_weight
    if weights is not None:
        check_class_values("class_weight", weights, options.num_classes)
        check_device("class_weight", weights, weight.device)
    if weights is not None and spec.smoothing:
        weights = weights.narrow(0, first_class, weight.shape[0] // spec.sub_centers)
        weights = weights.to(working_dtype(batch.features, weight))
    problem = Problem(batch.features, weight, batch.labels, weights if spec.smoothing else None)
    if not state.training or (options.sample_rate == 1 and not options.sparse):
        return problem, spec
    sampled = sample_problem(problem, spec, options.sample_rate, options.sparse)
    # A sample's factors would hold on to its rows, which are as large as their gradient.
    return sampled, spec._replace(ignore_index=-1, defer=spec.defer and sampled.weight is weight)
