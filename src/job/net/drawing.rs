//! A net's graph, with shapes and placement, as JSON and as Graphviz DOT.

use serde_json::{Value, json};

use super::module::{Graph, Node};
use crate::params::Units;

impl Node {
    fn is_split(&self, workers: usize) -> bool {
        self.units.is_some() && workers > 1
    }

    fn placement(&self, workers: usize) -> Vec<String> {
        let part = |worker| match self.units.filter(|_| self.is_split(workers)) {
            Some(units) => format!(
                "worker {worker}: units {:?} of all records",
                Units::of(&[units].into()).share(worker, workers)
            ),
            None => format!("worker {worker}: its own records"),
        };
        (0..workers).map(part).collect()
    }

    fn label(&self, workers: usize) -> String {
        let phase =
            self.only.map(|phase| format!(", {phase:?} only").to_lowercase()).unwrap_or_default();
        let mut lines =
            vec![self.name.clone(), format!("{}{phase}", self.kind), self.output.clone()];
        if self.is_split(workers) {
            lines.extend(self.placement(workers));
        }
        lines.join("\n")
    }
}

impl Graph {
    /// The source, the reader and what is inserted between them, or the parameter that is shared.
    fn links(&self, workers: usize) -> Vec<(usize, usize, String)> {
        let mut links = Vec::new();
        for (target, node) in self.nodes.iter().enumerate() {
            links.extend(node.sources.iter().map(|&source| {
                let steps = [(&self.nodes[source], "all-to-all"), (node, "all-gather")];
                let inserted: Vec<_> = steps
                    .into_iter()
                    .filter(|(node, _)| node.is_split(workers))
                    .map(|(_, step)| step)
                    .collect();
                (source, target, inserted.join(", "))
            }));
            links.extend(
                node.loans
                    .iter()
                    .map(|loan| (loan.lender, target, format!("shares {}", loan.lender_path))),
            );
        }
        links
    }

    /// With the keys of SINGA's graphs.
    pub fn json(&self, workers: usize) -> Value {
        let node = |node: &Node| {
            json!({
                "id": node.name,
                "label": node.label(workers),
                "shape": "box",
                "color": colour(node, workers),
                "type": node.kind,
                "output": node.output,
                "placement": node.placement(workers),
            })
        };
        let link =
            |(source, target, label)| json!({ "source": source, "target": target, "label": label });
        let links: Vec<_> = self.links(workers).into_iter().map(link).collect();
        json!({ "directed": 1, "nodes": self.nodes.iter().map(node).collect::<Vec<_>>(), "links": links })
    }

    pub fn dot(&self, workers: usize) -> String {
        let nodes = self.nodes.iter().enumerate();
        let nodes = nodes.map(|(index, node)| {
            format!(
                "  {index} [label={}, color={}];\n",
                quoted(&node.label(workers)),
                colour(node, workers)
            )
        });
        let links = self.links(workers).into_iter().map(|(source, target, label)| {
            format!("  {source} -> {target} [label={}];\n", quoted(&label))
        });
        format!(
            "digraph net {{\n  node [shape=box];\n{}}}\n",
            nodes.chain(links).collect::<String>()
        )
    }
}

fn colour(node: &Node, workers: usize) -> &'static str {
    if node.is_split(workers) { "red" } else { "black" }
}

/// Graphviz reads backslash escapes and HTML entities in a label.
fn quoted(text: &str) -> String {
    let escaped =
        text.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', r"\n");
    format!("\"{}\"", escaped.replace(char::is_control, "\u{fffd}"))
}
