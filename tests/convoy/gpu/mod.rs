//! What only a GPU backend can show. The reference is Flex, which the other tests check.

mod agreement;
mod launches;

use burn::prelude::*;
use burn_convoy::open_device;

use crate::support::*;

/// The GPU that all tests are run on, or else the first that is built in.
fn gpu() -> Device {
    let first = if cfg!(feature = "cuda") { "cuda" } else { "wgpu" };
    open_device(&named_device().unwrap_or(first.into())).unwrap().autodiff()
}

fn cpu() -> Device {
    Device::flex().autodiff()
}

#[test]
fn a_gpu_that_is_absent_is_a_plain_error() {
    for (is_built, name) in
        [(cfg!(feature = "cuda"), "cuda:99"), (cfg!(feature = "wgpu"), "wgpu:99")]
    {
        let phrases = if is_built { ["there is no GPU", name] } else { ["needs", "feature"] };
        assert_refused(open_device(name), &phrases);
    }
}
