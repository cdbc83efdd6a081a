"""A real IPython kernel, and a cell's outputs in the final state that a front end would show."""

import ast
import re
import subprocess
from dataclasses import dataclass, field

from jupyter_client import KernelManager

_TIMEOUT_S = 180


@dataclass
class CellResult:
    status: str = ""
    messages: list = field(default_factory=list)
    displays: list = field(default_factory=list)  # the content of each display_data, after its updates

    def get_contents(self, message_type):
        return [message["content"] for message in self.messages if message["msg_type"] == message_type]

    @property
    def printed(self):
        return "".join(content["text"] for content in self.get_contents("stream"))

    @property
    def value(self):
        return next((content["data"]["text/plain"] for content in self.get_contents("execute_result")), None)

    @property
    def tracebacks(self):
        return [re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"])) for error in self.get_contents("error")]

    @property
    def report(self):
        (report,) = [display["data"] for display in self.displays if display["data"]["text/plain"]]
        return report


class Kernel:
    def __init__(self, environment, directory):
        self.manager = KernelManager()
        self.manager.start_kernel(env=environment, cwd=str(directory), stderr=subprocess.DEVNULL)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(_TIMEOUT_S)

    def __enter__(self):
        assert self.run("%load_ext gpumem_magic\nimport gpumem_magic as gm").status == "ok"
        return self

    def __exit__(self, *_error):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code, *, interrupt_on=None, **options):
        """`interrupt_on` is text whose printing triggers an interrupt."""
        cell = CellResult()

        def handle_message(message):
            kind, content = message["msg_type"], message["content"]
            cell.messages.append(message)
            if kind == "display_data":
                cell.displays.append(dict(content))
            elif kind == "update_display_data":
                for display in cell.displays:
                    if display["transient"] == content["transient"]:
                        display["data"] = content["data"]
            elif kind == "clear_output":
                cell.displays.clear()
            elif kind == "stream" and interrupt_on and interrupt_on in content["text"]:
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            code, output_hook=handle_message, timeout=_TIMEOUT_S, stop_on_error=False, **options
        )
        cell.status = reply["content"]["status"]
        return cell

    def complete(self, line):
        """Return the completions of `line`, as whole lines."""
        reply = self.client.complete(line, reply=True, timeout=_TIMEOUT_S)["content"]
        return [line[: reply["cursor_start"]] + match for match in reply["matches"]]

    def get_help(self, name):
        reply = self.client.execute(f"{name}?", reply=True, timeout=_TIMEOUT_S)["content"]
        return reply["payload"][0]["data"]["text/plain"]

    def evaluate(self, expression):
        cell = self.run(f"print(repr({expression}))")
        assert cell.status == "ok", cell.tracebacks
        return ast.literal_eval(cell.printed)
