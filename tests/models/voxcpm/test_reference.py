"""Against what upstream's code computes on two tiny checkpoints."""

import json
from types import SimpleNamespace

import kit
import numpy as np
import pytest
import torch

import common
import train_voxcpm as script

pytestmark = kit.needs_shared("reference/voxcpm")
REFERENCE = kit.SHARED / "reference" / "voxcpm"


def assert_near(ours, expected, limit, name=""):
    ours = torch.as_tensor(ours).detach()
    assert ours.shape == expected.shape, name
    assert (ours - expected).abs().max() <= limit * expected.abs().max(), name


@pytest.fixture(params=["v1", "v2"])
def ref(request):
    folder = REFERENCE / request.param
    ref = SimpleNamespace(
        folder=folder, cases=common.load(folder / "cases.json"), config=script.read_config(folder / "model")
    )
    ref.tensors = common.load(folder / "expected.safetensors")
    for i in range(3):
        script.write_audio(kit.Path("a.wav"), ref.tensors[f"wav.{i}"].numpy(), 16000)
        kit.Path("a.wav").rename(f"wav.{i}")
    kit.Path("clips.jsonl").write_text("\n".join(map(json.dumps, ref.cases["batch"])))
    ref.flags = kit.words("--pretrained_path", folder / "model", "--train_manifest clips.jsonl --batch_size 2")
    ref.scored = ref.tensors["batch.loss_mask"].flatten() > 0
    ref.draws = [ref.tensors[f"draw.{name}"][ref.scored] for name in ("keep", "t", "noise")]
    ref.draws = ref.draws[0].float(), ref.draws[1], ref.draws[2].mT
    return ref


def test_tokens(ref):
    tokenizer = script.Tokenizer(ref.config.folder)
    for i, text in enumerate(ref.cases["tokens"]):
        assert tokenizer(text) == ref.tensors[f"tokens.{i}"].tolist()


def test_vae(ref):
    vae = script.load_vae(ref.config)
    for i in range(3):
        patches_APD = vae.encode(script.read_audio(kit.Path(f"wav.{i}"), 16000))
        assert_near(patches_APD.flatten(0, 1).T, ref.tensors[f"vae.latent.{i}"], 1e-4)
    assert_near(vae.decode(patches_APD), ref.tensors["vae.decoded.2"], 1e-4)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tag", ["", "lora."])
def test_forward_and_gradients(ref, tag, recompute):
    samples, _, patches_APD, _ = script.load_corpus(script.parse_args(ref.flags), ref.config, kit.device())
    batch, expected = script.collate(samples, patches_APD, patches_APD, kit.device()), ref.tensors
    model = script.build_model(script.parse_args([]), ref.config, ref.config.folder, is_base=True)
    if tag:
        script.add_lora(model, script.adapter_info(ref.folder / "lora")["lora_config"])
        script.load_adapter(model, ref.folder / "lora")

    lengths_B = (expected["batch.text_mask"] + expected["batch.audio_mask"]).sum(1)
    assert [s.positions for s in samples] == lengths_B.tolist() == expected["batch.estimated_lengths"].tolist()
    read = (torch.arange(expected["batch.text_mask"].shape[1]) < lengths_B[:, None] - 2).flatten()
    heard = read & (expected["batch.audio_mask"].flatten() > 0)
    assert torch.equal(batch.ids_N, expected["batch.text_tokens"].flatten()[read])
    assert torch.equal(batch.last_K, expected["batch.labels"].flatten()[ref.scored])
    assert_near(batch.inputs_A, expected["batch.audio_feats"].flatten(0, 1)[heard], 1e-4)
    assert_near(batch.target_KPD, expected["batch.audio_feats"].flatten(0, 1)[ref.scored], 1e-4)

    calls = {}
    for name, module in model.named_modules():
        module.register_forward_hook(
            lambda _, inputs, output, name=name: calls.setdefault(name, (*inputs, output)) and None
        )
        module.recompute = recompute
    losses_2, _ = model(batch, *ref.draws)
    losses_2.sum().backward()
    dit = calls["feat_decoder.estimator"]
    mu_KSW, _ = model.read(batch.ids_N, batch.audio_A, batch.inputs_A, batch.before_K, batch=batch)
    ours = {  # each with the rows that we compute
        "enc_out": (calls["feat_encoder"][-1], heard),
        "patch_embed": (calls["enc_to_lm_proj"][-1], heard),
        "lm_in": (calls["base_lm"][0][0], read),
        "lm_layer0": (calls["base_lm.layers.0"][-1][0], read),
        "lm_out": (calls["base_lm"][-1][0], read),
        "fsq_in": (calls["fsq_layer.in_proj"][-1], heard),
        "fsq_out": (calls["fsq_layer.out_proj"][-1], heard),
        "res_in": (calls["residual_lm"][0][0], read),
        "res_out": (calls["residual_lm"][-1][0], read),
        "stop_logits": (calls["stop_head"][-1], ref.scored),
        "dit_mu": (mu_KSW.flatten(1), ref.scored),
        "dit_mu_dropped": (dit[1].flatten(1), ref.scored),
        "time_embed": (calls["feat_decoder.estimator.time_mlp.linear_2"][-1], ref.scored),
        "dit_noisy": (dit[0].mT, ref.scored),
        "dit_prev": (dit[3].mT, ref.scored),
        "dit_out": (dit[-1].mT, ref.scored),
    }
    for name in (name for name in expected if name.startswith(f"{tag}fwd.")):
        tensor, rows = ours[name.split(".")[-1]]
        assert_near(tensor, expected[name].reshape(len(rows), *tensor.shape[1:])[rows], 1e-4, name)
    for loss, name in zip(losses_2, ("diff", "stop"), strict=True):
        assert_near(loss, expected[f"{tag}loss.{name}"], 2e-5)
    for name in (name for name in expected if name.startswith(f"{tag}grad.")):
        assert_near(model.get_parameter(name.removeprefix(f"{tag}grad.")).grad, expected[name], 1e-4, name)
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    assert_near(torch.nn.utils.get_total_norm(grads), expected[f"{tag}grad_norm"], 2e-5)


@pytest.mark.parametrize("tag", ["", "lora."])
def test_five_updates_of_the_script_s_own_loop(ref, tag, monkeypatch):
    monkeypatch.setattr(script.VoxCPM, "draw", lambda *_: ref.draws)
    monkeypatch.setattr(np.random, "default_rng", lambda _: SimpleNamespace(permutation=np.arange))
    settings = [f"--{key}={value}" for key, value in ref.cases["steps"].items()]
    kit.run(
        "voxcpm", *ref.flags, *settings, "--num_iters 5 --out out", *["--lora_path", ref.folder / "lora"] * bool(tag)
    )
    losses = [[record["loss/diff"], record["loss/stop"]] for record in kit.log("out")]
    assert_near(losses, ref.tensors[f"{tag}steps.loss"], 2e-5)


def test_generation(ref, monkeypatch):
    sample, seen = script.sample, {}
    monkeypatch.setattr(script, "sample", lambda *args: seen.setdefault("result", sample(*args)))
    for name, case in ref.cases["gen"].items():
        flags = [f"--{key}={value}" for key, value in case.items() if key not in ("text", "lora", "retry_badcase")]
        flags += [f"--lora_path={ref.folder / 'lora'}"] if case.get("lora") else ref.flags[:2]
        cfg, stops = script.parse_args([*flags, "--retries=0", "--precision=fp32"]), []
        trained = script.TrainedModel(cfg)
        model, vae = trained.model, trained.vae
        model.stop_head.register_forward_hook(lambda _, __, output, stops=stops: stops.append(output))
        assert_near(
            script.speak(cfg, model, vae, kit.device(), case["text"]), ref.tensors[f"gen.{name}.wav"], 2e-3, name
        )
        assert_near(seen.pop("result")[0], ref.tensors[f"gen.{name}.patches"], 2e-3, name)
        # The first three are of `cache_is_exact`.
        assert_near(torch.cat(stops[3:]), ref.tensors[f"gen.{name}.stop_logits"], 2e-3, name)


@pytest.mark.parametrize("release", ["VoxCPM-0.5B", "VoxCPM1.5", "VoxCPM2"])
def test_published_names_and_shapes(release):
    config = script.read_config(REFERENCE / "published" / release)
    with torch.device("meta"):
        parts = {"model": script.VoxCPM(config), "audiovae": script.AudioVAE(config)}
    shapes = {part: {name: list(t.shape) for name, t in module.state_dict().items()} for part, module in parts.items()}
    assert shapes == common.load(config.folder / "published-shapes.json")
