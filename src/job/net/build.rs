//! Checks a net's graph, and builds its layers one by one on a record of the data.

use std::{collections::BTreeMap, sync::Arc};

use burn::{module::Module, tensor::Device};

use super::{
    Features, Layer, LayerConfig, Net, NetConfig, ParamConfig, Partition, Pass, Phase,
    carry::Carry,
    module::{Graph, LayerError, Node},
    params::{Loan, replace},
};
use crate::{
    comm::Failure,
    data::SequenceBatch,
    job::{GroupConfig, Registry},
    optim::Limit,
    panics::catch_panic,
    params::{listings, outline},
    settings::Choice,
};

const MAX_LAYERS: usize = 4096;
/// Above this, a size is a typing error that would exhaust memory.
pub(super) const MAX_ELEMENTS: usize = 1 << 30;

/// Where in a net a layer is being made.
pub struct Site<'a> {
    /// What its sources give for one record, which shows their shapes.
    pub sources: &'a [Features],
    /// The one to create parameters on.
    pub device: &'a Device,
    /// How workers are to divide it. To split by units, make a [`ByUnits`](crate::nn::ByUnits).
    pub partition: Partition,
}

impl Site<'_> {
    /// The [`sources`](Self::sources).
    ///
    /// # Errors
    /// Unless there are so many.
    pub fn inputs<const N: usize>(&self) -> Result<&[Features; N], Failure> {
        self.sources
            .try_into()
            .map_err(|_| format!("it needs {N} `sources`, and has {}", self.sources.len()).into())
    }
}

struct Builder<'a> {
    config: &'a NetConfig,
    registry: &'a Registry,
    record: &'a SequenceBatch,
    device: &'a Device,
    /// These three have an entry for each layer that has been built.
    nodes: Vec<Node>,
    layers: Vec<Layer>,
    outputs: Vec<Features>,
    groups: Vec<GroupConfig>,
    elements: usize,
}

/// `record` is a batch for inference on `device`.
pub(super) fn build(
    config: &NetConfig,
    registry: &Registry,
    record: &SequenceBatch,
    device: &Device,
) -> Result<Net, Failure> {
    let algorithm = registry
        .algorithms
        .get(&config.algorithm, &[])
        .and_then(|make| make(&config.algorithm, config));
    let (algorithm, order) = (algorithm?, sorted(&config.layers)?);
    let (nodes, layers, outputs, groups) = Default::default();
    let mut builder =
        Builder { config, registry, record, device, nodes, layers, outputs, groups, elements: 0 };
    let guarded = |layer: &LayerConfig, work: &mut dyn FnMut() -> Result<(), Failure>| {
        catch_panic(work)
            .unwrap_or_else(|message| Err(message.into()))
            .map_err(|error| LayerError::of(&layer.name, error))
    };
    for (layer, sources) in &order {
        guarded(layer, &mut || builder.add(layer, sources))?;
    }
    // A lender may come after its borrower.
    for (index, (layer, _)) in order.iter().enumerate() {
        guarded(layer, &mut || builder.borrow(index, layer))?;
    }
    let Builder { nodes, mut layers, groups, .. } = builder;
    for (node, layer) in nodes.iter().zip(&mut layers) {
        *layer = node.loans.iter().fold(layer.clone(), |layer, loan| loan.stub(layer));
    }
    let labels =
        nodes.iter().find(|node| node.kind == "softmax-loss").and_then(|loss| loss.sources.get(1));
    let counted = labels.map(|&labels| order[labels].0).filter(|labels| labels.kind == "ids-input");
    let counted = counted.map(|labels| {
        labels.settings.get("stream").and_then(toml::Value::as_str).unwrap_or("label").into()
    });
    Ok(Net {
        graph: Arc::new(Graph { nodes, algorithm, counted, groups }),
        layers,
        carry: Carry::default(),
    })
}

/// The layers with each after its sources, and the places of those.
fn sorted(layers: &[LayerConfig]) -> Result<Vec<(&LayerConfig, Vec<usize>)>, Failure> {
    if layers.len() > MAX_LAYERS {
        return Err(format!("a net has at most {MAX_LAYERS} `layers`").into());
    }
    let mut index = BTreeMap::new();
    for (at, LayerConfig { name, .. }) in layers.iter().enumerate() {
        if name.is_empty() || name.contains('.') || index.insert(name, at).is_some() {
            return Err(LayerError::of(
                name,
                "its name must be its own, not empty, and without a dot",
            ));
        }
    }
    let mut sources = Vec::new();
    for (at, layer) in layers.iter().enumerate() {
        let find = |name| {
            index.get(name).copied().ok_or_else(|| {
                LayerError::of(&layer.name, format!("among its `sources`, {name:?} is no layer"))
            })
        };
        sources.push(match &layer.sources {
            Some(names) => names.iter().map(find).collect::<Result<_, _>>()?,
            None => Vec::from_iter(at.checked_sub(1).filter(|_| !layer.kind.ends_with("input"))),
        });
    }
    let (mut order, mut places) = (Vec::new(), vec![None; layers.len()]);
    while let Some(mut waiting) = places.iter().position(Option::is_none) {
        // Following sources that are yet to be placed ends at a layer that is ready, or goes round.
        let mut trail = Vec::new();
        while let Some(&source) = sources[waiting].iter().find(|&&source| places[source].is_none())
        {
            trail.push(waiting);
            if trail.len() > layers.len() {
                let start = trail.iter().rposition(|&other| other == source).unwrap_or(0);
                let cycle: Vec<_> = trail[start..].iter().map(|&at| &layers[at].name).collect();
                return Err(LayerError::of(
                    &layers[waiting].name,
                    format!("its `sources` lead back to it, through {cycle:?}"),
                ));
            }
            waiting = source;
        }
        places[waiting] = Some(order.len());
        order.push((
            &layers[waiting],
            sources[waiting].iter().filter_map(|&source| places[source]).collect(),
        ));
    }
    Ok(order)
}

impl Builder<'_> {
    fn add(&mut self, config: &LayerConfig, sources: &[usize]) -> Result<(), Failure> {
        let inputs: Vec<_> = sources.iter().map(|&source| self.outputs[source].clone()).collect();
        sources.iter().try_for_each(|&source| self.check_phase(source, config.only))?;
        let partition = config.partition.unwrap_or(self.config.partition);
        let choice = Choice { name: config.kind.clone(), settings: config.settings.clone() };
        let mut layer = self.registry.layers.get(&choice, &[])?(
            &choice,
            &Site { sources: &inputs, device: self.device, partition },
        )?;
        let elements = |shape: &[usize]| {
            shape.iter().fold(1_usize, |product, &size| product.saturating_mul(size))
        };
        let sizes = outline(&layer).into_values().map(|(_, shape)| elements(&shape));
        self.elements = sizes.fold(self.elements, usize::saturating_add);
        if self.elements > MAX_ELEMENTS {
            return Err(format!(
                "it takes the net to {} parameters, and the limit is 2^30",
                self.elements
            )
            .into());
        }
        for (path, param) in special(config, &layer)? {
            layer = self.prepare(layer, &config.name, &path, param)?;
        }
        let listings = listings(&layer);
        let units = listings.iter().find_map(|listing| listing.units).map(|units| units.units);
        if config.partition == Some(Partition::Units) && units.is_none() && !listings.is_empty() {
            return Err(
                "its `partition` is by units, which only linear and convolution layers have".into(),
            );
        }

        let (mode, carry) = Default::default();
        let mut pass = Pass::new(self.record, Phase::Test, 1, &mode, &carry);
        let output = layer.valid().forward(&inputs, &mut pass)?;
        let LayerConfig { name, kind, only, .. } = config.clone();
        self.nodes.push(Node {
            name,
            kind,
            sources: sources.to_vec(),
            only,
            loans: Vec::new(),
            output: output.to_string(),
            units,
        });
        self.layers.push(layer);
        self.outputs.push(output);
        Ok(())
    }

    /// A reader must get the same shape in every phase that it runs in.
    fn check_phase(&self, source: usize, reader: Option<Phase>) -> Result<(), Failure> {
        let node = &self.nodes[source];
        let Some(only) = node.only.filter(|&only| reader != Some(only)) else { return Ok(()) };
        match node.sources.first().filter(|&&first| self.nodes[first].output == node.output) {
            Some(&first) => self.check_phase(first, Some(if only == Phase::Train { Phase::Test } else { Phase::Train })),
            None => Err(format!("it reads {:?}, which runs in one phase `only` and cannot be skipped; give it the same", node.name).into()),
        }
    }

    fn prepare(
        &mut self,
        mut layer: Layer,
        name: &str,
        path: &str,
        param: &ParamConfig,
    ) -> Result<Layer, Failure> {
        let ParamConfig { ref init, rate_scale, decay_scale, ref share, transposed } = *param;
        Limit::NotNegative
            .check("`rate_scale`", rate_scale)
            .and(Limit::NotNegative.check("`decay_scale`", decay_scale))?;
        let is_scaled = (rate_scale, decay_scale) != (1.0, 1.0);
        if (share.is_some() && (is_scaled || init.is_some())) || (share.is_none() && transposed) {
            return Err("`share` goes with `transposed` and nothing else; set the rest where the parameter is owned".into());
        }
        if is_scaled {
            self.groups.push(GroupConfig {
                paths: vec![format!("{name}.{path}")],
                rate_scale,
                decay_scale,
            });
        }
        if let Some(init) = init {
            let values = self.registry.initializers.get(init, &[])?(
                init,
                &outline(&layer)[path].1,
                self.device,
            )?;
            layer = replace(layer, path, |_, _| values.clone());
        }
        Ok(layer)
    }

    fn borrow(&mut self, index: usize, config: &LayerConfig) -> Result<(), Failure> {
        for (path, ParamConfig { share, transposed, .. }) in special(config, &self.layers[index])? {
            let Some(share) = share else { continue };
            let unknown = || format!("`share` names {share:?}, but no layer owns such a parameter");
            let (name, lender_path) = share.split_once('.').ok_or_else(unknown)?;
            let lender =
                self.nodes.iter().position(|node| node.name == name).ok_or_else(unknown)?;
            let theirs =
                self.config.layers.iter().find(|layer| layer.name == name).ok_or_else(unknown)?;
            let is_borrowed = special(theirs, &self.layers[lender])?
                .iter()
                .any(|(path, param)| path == lender_path && param.share.is_some());
            let (_, lent) = outline(&self.layers[lender])
                .remove(lender_path)
                .filter(|_| !is_borrowed)
                .ok_or_else(unknown)?;
            let (shape, mut lent) = (outline(&self.layers[index])[&path].1.to_vec(), lent.to_vec());
            if *transposed {
                lent.reverse();
            }
            if lent != shape || (*transposed && shape.len() != 2) {
                return Err(format!(
                    "its {path} is {shape:?}, and what it would `share` is {lent:?}"
                )
                .into());
            }
            if self.nodes[index].units.or(self.nodes[lender].units).is_some() {
                return Err("layers that `share` a parameter are partitioned by batch".into());
            }
            self.nodes[index].loans.push(Loan {
                path,
                lender,
                lender_path: lender_path.into(),
                shape,
                is_transposed: *transposed,
            });
        }
        Ok(())
    }
}

/// The paths of the parameters that a layer's `params` speak of.
fn special<'a>(
    config: &'a LayerConfig,
    layer: &Layer,
) -> Result<Vec<(String, &'a ParamConfig)>, Failure> {
    let (paths, mut found): (Vec<_>, _) = (outline(layer).into_keys().collect(), Vec::new());
    for (key, param) in &config.params {
        let matching =
            paths.iter().filter(|path| *path == key || path.rsplit('.').next() == Some(key));
        let before = found.len();
        found.extend(matching.map(|path| (path.clone(), param)));
        if found.len() == before {
            return Err(format!("it has no parameter `{key}`, only {paths:?}").into());
        }
    }
    Ok(found)
}
