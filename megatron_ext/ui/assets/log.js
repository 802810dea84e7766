// A run's log. It follows the newest line, and holds still while the reader has scrolled up.
// Gradio redraws a component's children at each update. It leaves a shadow root alone.
const root = element.attachShadow({ mode: "open" });
const lines = root.appendChild(document.createElement("pre"));
const notice = root.appendChild(document.createElement("p"));
lines.part = "lines";
lines.tabIndex = 0;
notice.part = "notice";
let shownRun = null;
let follows = true;

function show() {
    const { run, text, held } = props.value || {};
    follows ||= run !== shownRun;
    notice.textContent = follows ? "" : held;
    if (follows && lines.textContent !== text) {
        lines.textContent = text ?? "";
        shownRun = run;
        lines.scrollTop = lines.scrollHeight;
    }
}

lines.addEventListener("scroll", () => {
    follows = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 8;
    show();
});
// While its tab is hidden, the log has no height and cannot scroll.
new ResizeObserver(() => follows && (lines.scrollTop = lines.scrollHeight)).observe(lines);
watch("value", show);
show();
