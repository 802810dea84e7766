"""The web page: its three tabs, its language, and what leads from one tab to the next."""

from pathlib import Path
from typing import Any

import gradio as gr

from megatron_ext.ui.drawing import QUIETLY, Labels, keep_drawn
from megatron_ext.ui.runs_tab import RunsTab
from megatron_ext.ui.setup.tab import SetUpTab
from megatron_ext.ui.texts import LANGUAGES, Translator
from megatron_ext.ui.try_tab import Conversation, TryTab

_RECALL_LANGUAGE = """() => localStorage.getItem("megatron_ext.language")
    ?? (navigator.language.startsWith("zh") ? "zh" : "en")"""
_STORE_LANGUAGE = '(language) => localStorage.setItem("megatron_ext.language", language)'
_DECLARE_LANGUAGE = "(language) => { document.documentElement.lang = language; }"


def build_page(root: Path) -> gr.Blocks:
    """`root` is the folder of the runs."""
    labels = Labels()
    with gr.Blocks(title="megatron_ext", analytics_enabled=False, fill_width=True) as page:
        with gr.Row(elem_id="header"):
            gr.HTML("<h1>megatron_ext</h1>", js_on_load=None)
            choices = [(name, code) for code, name in LANGUAGES.items()]
            language = gr.Radio(choices, value="en", container=False, scale=0, min_width=200)
        with gr.Tabs() as tabs:
            with labels.make(gr.Tab, "tabs.set_up", id="set_up") as set_up_tab:
                set_up = SetUpTab(root, labels)
            with labels.make(gr.Tab, "tabs.runs", id="runs") as runs_tab:
                runs = RunsTab(root, labels)
            with labels.make(gr.Tab, "tabs.try", id="try") as try_tab:
                chat = TryTab(root, labels)

        page.load(None, outputs=language, js=_RECALL_LANGUAGE)
        language.input(None, language, js=_STORE_LANGUAGE)
        language.change(None, language, js=_DECLARE_LANGUAGE)
        keep_drawn(
            lambda values: labels.look(Translator(values[language])),
            [language.change],
            [language],
            labels.keys,
        )

        set_up.connect(language, page.load)
        runs.connect(language, runs_tab.select, [set_up_tab.select, try_tab.select])
        chat.connect(language, try_tab.select)
        set_up.started.change(_opening("runs"), set_up.started, [runs.chosen, tabs], **QUIETLY)
        runs.try_it.click(_opening("try"), runs.chosen, [chat.model, tabs], **QUIETLY)
        runs.try_it.click(Conversation, outputs=chat.conversation, **QUIETLY)
        if set_up.host.gpus:  # The run was planned with the whole GPU.
            set_up.started.change(chat.slot.unload, **QUIETLY)
    return page


def _opening(tab: str) -> Any:
    """A handler that takes a run's name to another tab."""
    return lambda name: (name, gr.Tabs(selected=tab))
