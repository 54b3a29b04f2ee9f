"""Norms over the channels of a channels-first tensor, with no transpose.

Neighbouring threads take neighbouring positions, so accesses coalesce and each lane has a statistic of its
own. The block's other dimension shares out the channels.
"""

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import Extent, LaunchPlan, ceil_div
from normfuse.kernels.cuda.schedules.kernel import KernelBody, Module, Place, divide, wide
from normfuse.kernels.cuda.schedules.statistics import merge_across, power_of_two
from normfuse.kernels.cuda.schedules.streaming import Sweep
from normfuse.kernels.formula import Expr

_BLOCK = 256


def plans(module: Module, lanes: int) -> list[LaunchPlan]:
    channels = module.variant.spec.channels
    least_width = 8 if lanes > 1 else 32
    # A thread takes more than of a row, or it would spend more on merging statistics than on gathering them.
    channels_a_thread = 4 * module.schedule.vectors_a_thread
    height = min(_BLOCK // least_width, power_of_two(ceil_div(channels, channels_a_thread)))
    width = max(least_width, _BLOCK // 2 // height)
    blocks = Extent(per=1, tile=width * lanes)

    def columns(k: KernelBody) -> None:
        plane = T.Bind(k.in_vectors(k.positions))
        batch, tile = divide(k.block, T.Bind(T.truncdiv(plane + (width - 1), width)))
        first_channel, across = divide(k.thread, width)
        wanted = T.Bind(tile * width + wide(across))
        index = T.Bind(T.min(wanted, plane - 1))

        def place(channel: Expr) -> Place:
            return Place(batch, wide(channel), index, (batch * channels + wide(channel)) * plane + index)

        sweep = Sweep(k, place, first_channel, height, T.int32(channels))
        moments = sweep.moments(lanes)
        merge_across(k, moments, width, width * height)
        sweep.write([statistic.normalizer() for statistic in moments], wanted == index)

    return [module.plan(lanes, module.launch(columns, lanes, blocks, width * height))]
