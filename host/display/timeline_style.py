"""The timeline page's style sheet."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #fff; --ink: #1c2330; --soft: #5d6778; --line: #e3e7ee; --shade: #f5f7fa;
  --model: #3b6fe0; --tool: #e8a020; --wait: #b9c2d1; --run: #dde4f1; --ask: #8e3bc9;
  --good: #18794e; --bad: #c62a2f; --warn: #9a6200; --who: 19rem;
}
@media (prefers-color-scheme: dark) { :root {
  --page: #12161d; --ink: #e4e8ef; --soft: #98a2b3; --line: #29303c; --shade: #1a202a;
  --model: #6494f7; --tool: #f0b13e; --wait: #566073; --run: #2b3546; --ask: #c58af0;
  --good: #55c793; --bad: #ff8589; --warn: #f0b13e;
} }
* { box-sizing: border-box; }
body {
  margin: 0 auto; padding: 1.4rem 1.75rem; max-width: 90rem; background: var(--page); color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere;
}
p { margin: 0; }
h1 { margin: .2rem 0 .35rem; font-size: 1.1rem; line-height: 1.3; font-weight: 600; }
h2 { margin: .8rem 0 .3rem; font-size: .8rem; font-weight: 600; color: var(--soft); }
pre {
  margin: 0; padding: .6rem .8rem; max-height: 24rem; overflow: auto; white-space: pre-wrap;
  background: var(--shade); border-radius: 6px; font: 12.5px/1.5 ui-monospace, monospace;
}
.source, .legend, .scale, small { color: var(--soft); font-size: .78rem; }
.facts, .legend { display: flex; flex-wrap: wrap; gap: .2rem 1.2rem; align-items: center; }
.note { margin-top: .4rem; color: var(--warn); }
.status { font-weight: 600; color: var(--model); }
.good { color: var(--good); } .bad { color: var(--bad); } .warn { color: var(--warn); }
a { color: var(--model); font-weight: 600; text-decoration: none; }
.lead { display: flex; flex-wrap: wrap; gap: 0 1.75rem; }
.lead > section { flex: 3 1 26rem; min-width: 0; }
.lead > aside { flex: 2 1 20rem; min-width: 0; }
.lead > aside:empty { display: none; }
.lead pre { max-height: 17rem; }
.lead ul { margin: 0; padding: 0; max-height: 17rem; overflow: auto; list-style: none; font-size: .85rem; }
.lead li { padding: .1rem 0; }
.lead summary { color: var(--soft); font-size: .85rem; }
h2.bad { color: var(--bad); }
.legend { margin: 1.2rem 0 .2rem; }
.row {
  display: grid; grid-template-columns: var(--who) 1fr 4rem 3.8rem 4.4rem; align-items: center;
  font-variant-numeric: tabular-nums;
}
.row > :nth-child(n+3) { text-align: right; font-size: .8rem; }
.uncounted .row { grid-template-columns: var(--who) 1fr 4rem; }
.uncounted .row > :nth-child(n+4) { display: none; }
.scale { position: sticky; top: 0; z-index: 3; height: 1.6rem; background: var(--page); }
.scale, .lane, .subtree > summary { border-bottom: 1px solid var(--line); }
summary { cursor: pointer; }
main summary { list-style: none; }
main summary::-webkit-details-marker { display: none; }
.lane > summary { min-height: 2.1rem; }
.subtree > summary { color: var(--soft); font-size: .78rem; }
.subtree[open] > summary .extent { display: none; }
.who::before, .more summary::before {
  content: ""; position: absolute; margin: .42em 0 0 -.8rem; border: 4px solid transparent;
  border-left: 6px solid var(--soft); transform-origin: 3px 4px;
}
[open] > summary > .who::before, .more [open] > summary::before { transform: rotate(90deg); }
summary:hover { background: var(--shade); }
.who { padding: .25rem .8rem .25rem calc(var(--depth) * 1rem + .9rem); }
.who .status { margin-left: .5rem; font-size: .75rem; font-weight: 400; white-space: nowrap; }
.who small { display: block; overflow: hidden; white-space: nowrap; text-overflow: ellipsis; }
.track { position: relative; align-self: stretch; }
summary .track { background: linear-gradient(90deg, var(--line) 1px, transparent 0) 0 0 / var(--tick) 100%; }
.track > * { position: absolute; }
.track i { top: calc(50% - 8px); height: 16px; min-width: 2px; border-radius: 2px; }
.track .extent { top: calc(50% - 3px); height: 6px; background: var(--wait); }
.tick, .pause { bottom: .1rem; transform: translateX(-50%); white-space: nowrap; }
.pause { background: var(--page); padding: 0 .3rem; cursor: help; }
.run { background: var(--run); }
.model { background: var(--model); z-index: 1; }
.tool {
  background: var(--tool); color: #2b1d00; font: 10.5px/16px ui-monospace, monospace; text-indent: 6px;
  overflow: hidden; white-space: nowrap; text-overflow: ellipsis;
}
.wait { background: repeating-linear-gradient(135deg, var(--wait) 0 2px, var(--run) 2px 6px); }
.mark {
  display: inline-block; flex: none; min-width: 18px; height: 18px; padding: 0 3px; border-radius: 9px;
  background: var(--ask); color: var(--page); font-size: 11px; line-height: 18px; text-align: center;
}
.track .mark { top: calc(50% - 9px); margin-left: -9px; z-index: 2; box-shadow: 0 0 0 2px var(--page); }
.more { margin: .2rem 0 .7rem 2rem; padding-left: .4rem; border-left: 2px solid var(--line); }
.more { scroll-margin-top: 9rem; font-size: .85rem; }
.more:target { border-color: var(--model); }
.more summary, p.entry { display: flex; gap: .7rem; padding: .15rem .3rem .15rem 1.1rem; }
.more summary b, p.entry b { flex: none; max-width: 60%; font-weight: 600; }
.more small { flex: none; margin-left: auto; }
.gist { min-width: 0; overflow: hidden; white-space: nowrap; text-overflow: ellipsis; color: var(--soft); }
.entry[open] .gist { display: none; }
.entry pre { margin: .2rem 0 .4rem 1.1rem; }
.turn > .entry { margin-left: 1.1rem; }
.more .is-call b { font: 12.5px/1.55 ui-monospace, monospace; }
.is-mark b { color: var(--ask); }
.failed b, .failed small { color: var(--bad); }
.exchange { display: flex; gap: .55rem; padding: .15rem 0 .55rem .3rem; }
.exchange p { white-space: pre-wrap; max-height: 12rem; overflow: auto; }
.exchange em { color: var(--ask); font-style: normal; }
.legend span { display: inline-flex; gap: .4rem; align-items: center; }
.legend i { width: 18px; height: 10px; border-radius: 2px; }
.hint { margin-left: auto; }
@media (max-width: 46rem) {
  body { padding: 1rem; }
  .row, .uncounted .row { grid-template-columns: min(12rem, 38%) 1fr 3.4rem; }
  .row > :nth-child(n+4), .tick:nth-child(even) { display: none; }
  .more { margin-left: 0; }
}
"""
