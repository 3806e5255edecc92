"""What a report shows of the environment and of the commands."""

import pytest

from c10dplug_conformance.commands import Start, spell
from c10dplug_conformance.variables import shown_variables

SECRETS = (
    *("OMPI_MCA_orte_precondition_transports", "FI_PSM2_UUID", "FI_CXI_AUTH_KEY", "NCCL_API_TOKEN"),
    *("C10DPLUG_DRIVER", "UCX_PASSWORD", "NCCL_PLUGIN_APIKEY"),
)
PREFIXES = "OMPI_MCA_", "FI_", "NCCL_", "UCX_", "C10DPLUG_"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "s3cret") for name in SECRETS),
        ("NCCL_PROXY", "https://user:s3cret@proxy/path"),
        ("NCCL_PROXY", "https://me@example.org:s3cret@proxy/path"),
        ("OMPI_MCA_mca_base_env_list", "A=1;HF_TOKEN=s3cret"),
    ],
)
def test_secrets_are_hidden(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert "s3cret" not in str(shown_variables(PREFIXES))
    assert "s3cret" not in spell(["c10dplug", f"--launcher=mpiexec -x {name}={value} -n {{n}}"])


@pytest.mark.parametrize("option", ["-genv HF_TOKEN", "-env UCX_PASSWORD", "--mca orte_precondition_transports"])
def test_a_secret_in_the_word_after_its_name_is_hidden(option):
    launcher = f"mpiexec -genv A 1 {option} s3cret -n 2"
    for words in launcher.split(), ["c10dplug", "--launcher", launcher]:
        assert "s3cret" not in spell(words)
        assert "-genv A 1" in spell(words)


def test_settings_are_shown_and_what_the_launcher_adds_is_not(monkeypatch):
    settings = {"OMPI_MCA_btl": "self,tcp", "NCCL_IB_PKEY": "3", "NCCL_SOCKET_IFNAME": "=eth0"}
    for name, value in (settings | {"OMPI_MCA_ess_base_jobid": "7"}).items():
        monkeypatch.setenv(name, value)
    shown = shown_variables(PREFIXES)
    assert settings.items() <= shown.items()
    assert "OMPI_MCA_ess_base_jobid" not in shown


def test_a_command_for_many_hosts_stays_short():
    lines = spell(["a b"], [Start(f"node{index}", ("run", str(index))) for index in range(128)]).splitlines()
    assert lines[3:] == ["run 3 'a b'  # on node3", "# and likewise on 124 more"]
