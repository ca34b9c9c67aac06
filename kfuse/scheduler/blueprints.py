"""Plans in the disk cache."""

from kfuse.backends.device import Device
from kfuse.cache import Shelf, digest
from kfuse.frontends.listing import Listing
from kfuse.fusion.bounds import Written
from kfuse.fusion.emission.temporaries import Eliminated
from kfuse.fusion.emission.writer import Constant, Scalar
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Address, Batch, Buffer
from kfuse.fusion.pipeline import plan_as_written, plan_fusion
from kfuse.fusion.plan import FusedCall, Geometry, Plan, Step
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.ir.types import Int
from kfuse.scheduler.snapshots import Snapshot

_RECORDS = Step, FusedCall, Geometry, Eliminated, Listing, Address, Buffer, Scalar, Constant, Int, Refusal, Reason
_PLANS: Shelf[Plan] = Shelf("plan", Plan, Written, *_RECORDS)


def name_by_content(snapshot: Snapshot, device: Device) -> str:
    """Return what stands for a snapshot in any process. Kernels that are alike but not the same are told apart."""
    launchers = {launcher: k for k, launcher in enumerate(dict.fromkeys(shape.launcher for shape in snapshot.shapes))}
    shapes = [(launchers[each.launcher], each.grid, each.block, each.shared_bytes) for each in snapshot.shapes]
    rest = [value for field, value in snapshot._asdict().items() if field != "shapes"]
    return digest([launcher.digest for launcher in launchers], shapes, rest, device.target, device.assessor())


def blueprint_for(name: str, batch: Batch, device: Device, *, fuses: bool) -> Plan:
    def make() -> Plan:
        with sets.LOCK:
            return plan_fusion(batch, device.target, device.assess) if fuses else plan_as_written(batch)

    return _PLANS.fetch(name, make)
