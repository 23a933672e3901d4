"""The page's style sheet. The colours are Okabe and Ito's, which stay apart for colour-blind readers."""

STYLE = """
:root { color-scheme: light dark; --page: #fff; --card: #f4f6f8; --ink: #1b232c; --soft: #566270; --line: #d9dee4;
  --over: #b3261e; }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181d; --card: #1e242b; --ink: #e7ebef; --soft: #a0abb7; --line: #353e48; --over: #ff8a80; }
}
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 1040px; padding: 28px 24px 48px; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; font-variant-numeric: tabular-nums; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.6rem; line-height: 1.25; }
h2 { margin: 30px 0 6px; font-size: 1.15rem; }
h3 { margin: 20px 0 8px; font-size: .95rem; }
p { margin: 6px 0; }
small, .soft { color: var(--soft); font-size: .87rem; }
.finding { margin: 14px 0; padding: 10px 14px; border-radius: 6px; background: var(--card); }
pre { margin: 8px 0 4px; overflow-x: auto; font: .87rem/1.5 ui-monospace, monospace; }
.weights { --colour: #0072b2; } .gradients { --colour: #56b4e9; } .state { --colour: #e69f00; }
.activations { --colour: #009e73; } .scratch { --colour: #cc79a7; } .other { --colour: #8a939c; }
svg { display: block; width: 100%; overflow: visible; }
svg rect, svg path { fill: var(--colour, none); vector-effect: non-scaling-stroke; }
.grid { stroke: var(--line); } .divider { stroke: var(--page); stroke-width: 2; }
.limit { stroke: var(--ink); stroke-width: 2; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 14px; margin: 8px 0 12px; padding: 0; list-style: none;
  font-size: .87rem; }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 6px; border-radius: 2px;
  background: var(--colour); }
.bars { display: grid; grid-template-columns: fit-content(45%) max-content 1fr; gap: 5px 14px; align-items: center; }
.bars svg { height: 18px; }
.name small { white-space: nowrap; }
.value { text-align: right; font-weight: 600; } .over { color: var(--over); }
.timeline { display: grid; grid-template-columns: max-content 1fr; column-gap: 8px; margin-top: 16px;
  color: var(--soft); font-size: .8rem; }
.ticks { display: flex; flex-direction: column; justify-content: space-between; text-align: right; line-height: 0; }
.plot { position: relative; } .plot svg { height: 240px; }
.peak { position: absolute; width: 8px; height: 8px; margin: -4px; border-radius: 4px; background: var(--ink); }
.peak span { position: absolute; bottom: 5px; left: 8px; color: var(--ink); white-space: nowrap; }
.flipped span { right: 8px; left: auto; }
.steps { grid-column: 2; display: flex; padding-top: 4px; text-align: center; } .steps span { flex: 1; }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: .9rem; }
th, td { padding: 4px 0 4px 14px; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap; }
thead th { color: var(--soft); }
tr > :first-child { position: sticky; left: 0; max-width: 50vw; padding: 4px 8px 4px 0; overflow: hidden;
  background: var(--page); text-align: left; text-overflow: ellipsis; }
tbody th { font-weight: 400; }
details { border-bottom: 1px solid var(--line); } details[open] { padding-bottom: 20px; }
summary { padding: 8px 0; cursor: pointer; font-weight: 600; }
@media (max-width: 620px) {
  body { padding: 18px 14px 32px; }
  .bars { grid-template-columns: 1fr max-content; row-gap: 1px; font-size: .85rem; }
  .bars svg { grid-column: 1 / -1; height: 14px; margin-bottom: 7px; }
  .plot svg { height: 190px; }
}
"""
