from commands import ROOT, torchrun


def test_training_matches_a_single_process():
    output = torchrun(ROOT / "examples/train.py")
    for name in "DDP", "FSDP2":
        assert f"{name} on plug-gloo with 2 ranks matches a single process" in output
