"""In a real Jupyter kernel."""

import pytest
from jupyter_client.manager import KernelManager

CELL = """
import meta_rl

class Mine(meta_rl.envs.MetaPointGoalEnv):
    max_move = 0.1

keys = {"env": Mine, "n_itr": 2, "meta_batch_size": 2, "max_path_length": 4, "num_shards": 2}
run = meta_rl.Run.create("point", keys, "study/one")
run.train()
assert list(run.progress()["n_timesteps"]) == [320, 640]
meta_rl.Sweep("point", keys | {"seed": 2}, "study/more").run()
display(meta_rl.report("study", tasks=2))
meta_rl.plot("study")
"""


@pytest.mark.slow
def test_a_notebook_shows_the_bar_the_table_and_the_figure():
    (kernel := KernelManager(ip="127.0.0.1")).start_kernel()
    client, messages = kernel.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        reply = client.execute_interactive(CELL, output_hook=messages.append, timeout=240)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"].get("traceback")

    def shown(kind, form):
        return [m["content"]["data"].get(form, "") for m in messages if m["msg_type"] == kind]

    assert any("640 steps" in text for text in shown("update_display_data", "text/plain"))
    assert any("<th>after</th>" in text for text in shown("display_data", "text/html"))
    assert shown("execute_result", "image/png")[0].startswith("iVBOR")
