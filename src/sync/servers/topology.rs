use serde::{Deserialize, Serialize};

/// How workers and parameter servers are laid out. What is left unset follows from the preset, and
/// from the ranks and threads at hand.
///
/// The workers of a group take each step together, on the mean of their gradients. Groups do not
/// wait for each other, within `max_staleness`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Topology {
    #[serde(default)]
    pub(super) preset: Preset,
    /// It divides the number of workers.
    pub worker_groups: Option<usize>,
    /// Each holds all weights, and serves as many worker groups as the others.
    pub server_groups: Option<usize>,
    /// The even slices that a server group cuts the weights into.
    pub servers_per_group: Option<usize>,
    /// The last ranks, which hold all servers and do not train. With 0, servers are beside the workers.
    pub server_ranks: Option<usize>,
    /// The most steps by which any worker group may be behind in the weights that a worker gets; 1
    /// by default, because more costs AdamW accuracy. With 0, groups keep in step.
    pub max_staleness: Option<usize>,
    /// The updates after which a server group passes its changes on to the others. It is at most
    /// `max_staleness + 1`, and by default half of that.
    pub reconcile_every: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Preset {
    Sandblaster,
    #[default]
    AllReduce,
    Downpour,
    Hogwild,
}

macro_rules! setters {
    ($($setter:ident $field:ident,)*) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $setter(self, $field: usize) -> Self {
            Self { $field: Some($field), ..self }
        }
    )*};
}

impl Topology {
    /// One worker group. Of several ranks, a quarter hold the servers.
    pub fn sandblaster() -> Self {
        Self::of(Preset::Sandblaster)
    }

    /// One worker group, with a server beside each worker.
    pub fn all_reduce() -> Self {
        Self::of(Preset::AllReduce)
    }

    /// Each worker is a group. Of several ranks, a quarter hold the servers.
    pub fn downpour() -> Self {
        Self::of(Preset::Downpour)
    }

    /// Each worker is a group. Each rank has a server group, whose weights its workers share.
    pub fn hogwild() -> Self {
        Self::of(Preset::Hogwild)
    }

    setters! {
        with_worker_groups worker_groups,
        with_server_groups server_groups,
        with_servers_per_group servers_per_group,
        with_server_ranks server_ranks,
        with_max_staleness max_staleness,
        with_reconcile_every reconcile_every,
    }

    fn of(preset: Preset) -> Self {
        Self {
            preset,
            worker_groups: None,
            server_groups: None,
            servers_per_group: None,
            server_ranks: None,
            max_staleness: None,
            reconcile_every: None,
        }
    }
}
