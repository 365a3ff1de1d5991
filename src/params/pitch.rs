//! Spaces out the rows of `Linear` weights while a replica trains on Flex.
//!
//! The backward pass reads a weight column by column. Where rows lie a large power of two apart, as
//! in most models, a column falls into a few cache sets and every read misses. One cache line
//! between the rows prevents that. The result is an ordinary view with the same values, which the
//! fused optimizer updates in place. Some of Flex's operations copy a view, so users never get one.

use burn::module::Module;

/// How the rows of a weight lie in memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rows {
    Packed,
    Padded,
}

impl Rows {
    /// Rearranges the weights that gain from padding, unless they already lie this way.
    pub fn arrange<M: Module>(self, replica: M) -> M {
        cfg_select! {
            feature = "flex" => super::with_stand_ins(|| replica.map(&mut on_flex::Arranging { wanted: self, at_weight: false })),
            _ => replica,
        }
    }
}

#[cfg(feature = "flex")]
mod on_flex {
    use burn::{
        module::{ModuleMapper, Param},
        tensor::{DType, Tensor, TensorData},
    };

    use super::Rows;
    use crate::params::{
        flex::{self, FlexTensor},
        replica::in_context_of,
    };

    /// The `f32`s in a cache line.
    const LINE: usize = 16;
    /// Rows of a multiple of this many `f32`s crowd the sets of a first-level cache.
    const CROWDED_WIDTH: usize = 128;

    pub struct Arranging {
        pub wanted: Rows,
        pub at_weight: bool,
    }

    impl ModuleMapper for Arranging {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.at_weight = container == "Struct:Linear" && name == "weight";
        }

        fn exit_module(&mut self, _name: &str, _container: &str) {
            self.at_weight = false;
        }

        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let &[rows @ (1..), width @ (1..)] = &param.dims()[..] else { return param };
            let device = param.device();
            let gains = self.at_weight && width % CROWDED_WIDTH == 0 && param.is_require_grad();
            if !gains || param.dtype() != DType::F32 || !flex::holds(&device.clone().inner()) {
                return param;
            }
            param.map(|weight| {
                let storage = flex::into_storage(weight.inner());
                let storage = match self.wanted {
                    Rows::Packed => flex::packed(storage),
                    Rows::Padded if flex::padded_rows(&storage).is_some() => storage,
                    Rows::Padded => pad(&flex::packed(storage), rows, width),
                };
                in_context_of(&device, flex::from_storage(storage)).require_grad()
            })
        }
    }

    fn pad(packed: &FlexTensor, rows: usize, width: usize) -> FlexTensor {
        let mut padded = Vec::with_capacity(rows * (width + LINE));
        for row in packed.storage::<f32>().chunks(width) {
            padded.extend_from_slice(row);
            padded.extend([0.0; LINE]);
        }
        FlexTensor::from_data(TensorData::new(padded, [rows, width + LINE])).narrow(1, 0, width)
    }
}
