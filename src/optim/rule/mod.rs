//! The update rules. Each file has a rule's settings and its one [`Formula`].

mod adadelta;
mod adagrad;
mod adam;
mod adamax;
mod rmsprop;
mod sgd;

use std::{fmt, sync::Arc};

pub use adadelta::AdaDeltaRule;
pub use adagrad::{AdaGradRule, DecayedAdaGradRule};
pub use adam::{AdamRule, AdamWRule};
pub use adamax::AdamaxRule;
use burn::optim::momentum::MomentumConfig;
pub use rmsprop::RmsPropRule;
use serde::{Deserialize, Serialize, Serializer};
pub use sgd::SgdRule;

use super::{
    Formula, UpdaterError,
    kernel::{Kernel, compile},
};
use crate::settings::{Choice, Variants, defaults, filled, variants_by_name};

macro_rules! rules {
    ($($(#[$doc:meta])* $variant:ident($settings:ty) by $constructor:ident as $name:literal $read:literal,)*) => {
        /// How an [`Updater`](super::Updater) turns gradients into new weights.
        ///
        /// Settings have the names and defaults of Burn's optimizer where there is one, and give
        /// its results. Otherwise they are PyTorch's, and failing that PaddlePaddle's.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(remote = "Self")]
        #[non_exhaustive]
        pub enum Rule {
            $($(#[$doc])* #[serde(rename = $name, deserialize_with = $read)] $variant($settings),)*
            /// A rule of your own, made by [`Rule::custom`].
            #[serde(skip)]
            Custom(CustomRule),
        }

        impl Rule {
            $(
                #[doc = concat!("[`Rule::", stringify!($variant), "`] with its defaults.")]
                pub fn $constructor() -> Self {
                    <$settings>::new().into()
                }
            )*

            pub(super) fn check(&self) -> Result<(), UpdaterError> {
                match self {
                    $(Self::$variant(rule) => rule.check(),)*
                    Self::Custom(CustomRule { at: Some(_), .. }) => Ok(()),
                    Self::Custom(CustomRule { choice, .. }) => Err(UpdaterError::unregistered("rule", choice, Self::names())),
                }
            }

            /// The formula of a step, counted from 1.
            pub(super) fn at(&self, step: usize, rate: f64) -> Arc<dyn Kernel> {
                match self {
                    $(Self::$variant(rule) => rule.at(step, rate),)*
                    Self::Custom(rule) => rule.at.as_ref().expect("the rule was checked")(step, rate),
                }
            }
        }

        variants_by_name!(Rule, other: Custom);
        defaults!($($settings),*);

        $(impl From<$settings> for Rule {
            fn from(rule: $settings) -> Self {
                Self::$variant(rule)
            }
        })*
    };
}

rules! {
    /// Stochastic gradient descent, by default with no momentum.
    Sgd(SgdRule) by sgd as "sgd" "sgd::read",
    /// AdaGrad (Duchi, Hazan and Singer, 2011).
    AdaGrad(AdaGradRule) by adagrad as "adagrad" "filled",
    /// PaddlePaddle's AdaGrad with a sum that forgets.
    DecayedAdaGrad(DecayedAdaGradRule) by decayed_adagrad as "decayed-adagrad" "filled",
    /// RMSProp, plain or centred (Graves, 2013).
    RmsProp(RmsPropRule) by rmsprop as "rmsprop" "filled",
    /// AdaDelta (Zeiler, 2012). Its usual learning rate is 1.
    AdaDelta(AdaDeltaRule) by adadelta as "adadelta" "filled",
    /// Adam (Kingma and Ba, 2015).
    Adam(AdamRule) by adam as "adam" "filled",
    /// Adam with decoupled weight decay (Loshchilov and Hutter, 2019).
    AdamW(AdamWRule) by adamw as "adamw" "filled",
    /// Adam with the infinity norm (Kingma and Ba, 2015).
    Adamax(AdamaxRule) by adamax as "adamax" "filled",
}

impl Rule {
    /// SGD with classical momentum, undamped: `v ← momentum·v + g`.
    pub fn sgd_with_momentum(momentum: f64) -> Self {
        let momentum = MomentumConfig::new().with_momentum(momentum).with_dampening(0.0);
        SgdRule::new().with_momentum(Some(momentum)).into()
    }

    /// Whether the first value of state is a momentum. Nothing is known of a custom rule's.
    pub(super) fn has_momentum(&self) -> bool {
        match self {
            Self::Sgd(rule) => rule.momentum.is_some(),
            Self::DecayedAdaGrad(rule) => rule.momentum > 0.0,
            Self::RmsProp(rule) => rule.momentum > 0.0,
            Self::Adam(_) | Self::AdamW(_) | Self::Adamax(_) => true,
            Self::AdaGrad(_) | Self::AdaDelta(_) | Self::Custom(_) => false,
        }
    }

    /// A rule of your own. `formula` gets the step, counted from 1, and its learning rate.
    pub fn custom<F: Formula<N>, const N: usize>(
        name: &str,
        formula: impl Fn(usize, f64) -> F + Send + Sync + 'static,
    ) -> Self {
        Self::Custom(CustomRule {
            choice: Choice::new(name),
            at: Some(Arc::new(move |step, rate| compile(formula(step, rate)))),
        })
    }
}

/// The content of [`Rule::Custom`]. A saved config has only its name and settings, from which a
/// job's [`Registry`](crate::job::Registry) makes it again.
#[derive(Clone)]
pub struct CustomRule {
    choice: Choice,
    at: Option<Arc<MakeKernel>>,
}

type MakeKernel = dyn Fn(usize, f64) -> Arc<dyn Kernel> + Send + Sync;

impl Rule {
    /// Has `make` give the rule, if this one is only a name.
    pub(crate) fn resolved<E>(
        &self,
        make: impl FnOnce(&Choice) -> Result<Self, E>,
    ) -> Result<Self, E> {
        let Self::Custom(CustomRule { choice, at: None }) = self else { return Ok(self.clone()) };
        Ok(match make(choice)? {
            Self::Custom(rule) => Self::Custom(CustomRule { choice: choice.clone(), ..rule }),
            built_in => built_in,
        })
    }
}

impl From<Choice> for CustomRule {
    fn from(choice: Choice) -> Self {
        Self { choice, at: None }
    }
}

impl fmt::Debug for CustomRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.choice.fmt(f)
    }
}

impl Serialize for CustomRule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.choice.serialize(serializer)
    }
}
