import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def network(seed, device="cpu"):
    torch.manual_seed(seed)
    layers = nn.Linear(17, 301), nn.BatchNorm1d(301), nn.Tanh(), nn.Linear(301, 3)
    return nn.Sequential(*layers).to(device)


def losses(model, rank, device="cpu", steps=5):
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.01), []
    torch.manual_seed(100 + rank)
    for _ in range(steps):
        loss = (model(torch.randn(8, 17).to(device)) - rank).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
    return seen


def sharded(seed, mesh):
    model = network(seed, mesh.device_type)
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"bucket_cap_mb": 0.01},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True},
        {"static_graph": True},
        {"hook": default_hooks.fp16_compress_hook},
        {"builtin": dist.BuiltinCommHookType.FP16_COMPRESS},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ddp_gives_gloos_losses(ranks, device, options):
    def body(rank):
        hook, builtin = options.pop("hook", None), options.pop("builtin", None)
        model = DistributedDataParallel(network(rank, device), **options)
        if hook:
            model.register_comm_hook(None, hook)
        if builtin:
            model._register_builtin_comm_hook(builtin)
        return losses(model, rank, device)

    assert ranks(2, body) == ranks(2, body, "gloo")


def test_compiled_ddp(ranks):
    def body(rank):
        model = DistributedDataParallel(network(rank))
        return losses(torch.compile(model, backend="aot_eager"), rank, steps=3)

    assert ranks(2, body) == ranks(2, body, "gloo")


@pytest.mark.parametrize("by_all", [True, False])
def test_ddp_with_uneven_inputs(ranks, by_all):
    def body(rank):
        model = DistributedDataParallel(network(rank))
        with model.join(divide_by_initial_world_size=by_all):
            return losses(model, rank, steps=2 + 2 * rank)

    assert ranks(2, body) == ranks(2, body, "gloo")


def test_ddp_with_sparse_gradients(ranks):
    def body(rank):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Embedding(6, 2, sparse=True))
        model(torch.tensor([0, 2, 4][rank:])).sum().backward()
        return model.module.weight.grad.to_dense().tolist()

    assert ranks(2, body) == ranks(2, body, "gloo")


def test_fsdp2_gives_gloos_losses(ranks, device):
    def fsdp(rank):
        return losses(sharded(0, init_device_mesh(device, (2,))), rank, device)

    def ddp(rank):
        return losses(DistributedDataParallel(network(0, device)), rank, device)

    # On a GPU the reference is DDP, which needs less of Gloo and has the same losses.
    assert ranks(2, fsdp) == ranks(2, fsdp if device == "cpu" else ddp, "gloo")


def test_hybrid_sharding(ranks):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        return losses(sharded(0, mesh), rank)

    for got, want in zip(ranks(4, body), ranks(4, body, "gloo"), strict=True):
        assert got == pytest.approx(want, rel=1e-3)


def test_distributed_checkpoint(ranks, tmp_path):
    def body(rank):
        def check(model, seed):
            assert torch.equal(model[0].weight.full_tensor(), network(seed)[0].weight)

        mesh = init_device_mesh("cpu", (2,))
        checkpoint.save(sharded(1, mesh).state_dict(), checkpoint_id=tmp_path / "1")
        checkpoint.async_save(sharded(2, mesh).state_dict(), checkpoint_id=tmp_path / "2").result()
        model = sharded(0, mesh)
        for seed in (1, 2):
            checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / str(seed))
            check(model, seed)

        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, network(3).state_dict() if rank == 0 else {}, options=options)
        check(model, 3)
        dist.barrier()

    ranks(2, body)
