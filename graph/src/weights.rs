//! A net's weights. Each op has a module of its own type, and no list here names those types.

use crate::types::MAX_RANK;
use burn::module::{
    Content, Devices, Flag, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor, Param,
};
use burn::prelude::*;
use std::any::Any;
use std::fmt::Debug;

#[derive(Module, Debug)]
pub struct Network {
    pub layers: Vec<Weights>,
}

/// Any module whose tensors are floats.
#[derive(Debug)]
pub struct Weights(Box<dyn Erased>);

impl Weights {
    pub(crate) fn new(module: impl Module + 'static) -> Self {
        Self(Box::new(module))
    }

    /// The values that would train, without initialising any.
    pub(crate) fn trainable(&self) -> u64 {
        /// Running statistics, and the matrix under an adapter.
        fn is_fixed(field: &str) -> bool {
            field.starts_with("running_") || field == "base"
        }
        /// How many fixed fields are open, and the sum.
        struct Count(usize, u64);
        impl ModuleVisitor for Count {
            fn enter_module(&mut self, name: &str, _: &str) {
                self.0 += usize::from(is_fixed(name));
            }

            fn exit_module(&mut self, name: &str, _: &str) {
                self.0 -= usize::from(is_fixed(name));
            }

            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.1 += if self.0 > 0 { 0 } else { param.lazy_shape().num_elements() as u64 };
            }
        }
        let mut count = Count(0, 0);
        self.visit(&mut count);
        count.1
    }

    /// The paths of its tensors, without initialising any.
    pub(crate) fn fields(&self) -> Vec<String> {
        struct List(Vec<String>, Vec<String>);
        impl ModuleVisitor for List {
            fn enter_module(&mut self, name: &str, container: &str) {
                // A variant only chooses the rank.
                self.0.push(if container.starts_with("Enum:") {
                    String::new()
                } else {
                    name.to_owned()
                });
            }

            fn exit_module(&mut self, _: &str, _: &str) {
                self.0.pop();
            }

            fn visit_float<const D: usize>(&mut self, _: &Param<Tensor<D>>) {
                self.1.push(self.0.join(".").trim_start_matches('.').to_owned());
            }
        }
        let mut list = List(Vec::new(), Vec::new());
        self.visit(&mut list);
        list.1
    }

    pub(crate) fn get<M: 'static>(&self) -> &M {
        (&*self.0 as &dyn Any).downcast_ref().expect("an op gets the module that it made")
    }
}

/// `Module`, without its generic methods.
trait Erased: Any + Debug + Send {
    fn copy(&self) -> Weights;
    fn find_devices(&self, devices: Devices) -> Devices;
    fn change(self: Box<Self>, change: Change) -> Weights;
    fn without_autodiff(&self) -> Weights;
    fn show(&self, visitor: &mut dyn FnMut(Visit));
}

enum Change<'a> {
    Fork(&'a Device),
    Move(&'a Device),
    Materialize,
    Train,
    Map(&'a mut dyn FnMut(Mapping)),
}

/// A parameter comes as a `Param<Tensor<D>>` or a `Param<Flag>`.
enum Step<'a, P> {
    Enter(&'a str, &'a str),
    Exit(&'a str, &'a str),
    Param(P),
}

type Visit<'a> = Step<'a, &'a dyn Any>;
/// The parameter lies in an `Option`, to be taken out and put back.
type Mapping<'a> = Step<'a, &'a mut dyn Any>;

impl<M: Module + 'static> Erased for M {
    fn copy(&self) -> Weights {
        Weights::new(self.clone())
    }

    fn find_devices(&self, devices: Devices) -> Devices {
        self.collect_devices(devices)
    }

    fn change(self: Box<Self>, change: Change) -> Weights {
        Weights::new(match change {
            Change::Fork(device) => self.fork(device),
            Change::Move(device) => self.to_device(device),
            Change::Materialize => self.materialize(),
            Change::Train => self.train(),
            Change::Map(mapper) => self.map(&mut Mapper(mapper)),
        })
    }

    fn without_autodiff(&self) -> Weights {
        Weights::new(self.valid())
    }

    fn show(&self, visitor: &mut dyn FnMut(Visit)) {
        self.visit(&mut Visitor(visitor));
    }
}

struct Visitor<'a>(&'a mut dyn FnMut(Visit));

impl ModuleVisitor for Visitor<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.0(Step::Enter(name, container));
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.0(Step::Exit(name, container));
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        assert!(D <= MAX_RANK, "a weight has {D} axes");
        self.0(Step::Param(param));
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.0(Step::Param(flag));
    }
}

struct Mapper<'a>(&'a mut dyn FnMut(Mapping));

impl Mapper<'_> {
    fn pass<P: 'static>(&mut self, param: P) -> P {
        let mut slot = Some(param);
        self.0(Step::Param(&mut slot));
        slot.expect("it was put back")
    }
}

impl ModuleMapper for Mapper<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.0(Step::Enter(name, container));
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.0(Step::Exit(name, container));
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.pass(param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.pass(flag)
    }
}

macro_rules! for_each_rank {
    ($D:ident => $body:expr) => { for_each_rank!($D in [1 2 3 4 5 6] => $body) };
    ($D:ident in [$($d:literal)*] => $body:expr) => { $({ const $D: usize = $d; $body; })* };
}

fn replace<P: 'static>(slot: &mut dyn Any, change: impl FnOnce(P) -> P) {
    if let Some(slot) = slot.downcast_mut::<Option<P>>() {
        *slot = slot.take().map(change);
    }
}

impl Module for Weights {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.find_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.0.change(Change::Fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.0.change(Change::Move(device))
    }

    fn materialize(self) -> Self {
        self.0.change(Change::Materialize)
    }

    fn train(self) -> Self {
        self.0.change(Change::Train)
    }

    fn valid(&self) -> Self {
        self.0.without_autodiff()
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.0.show(&mut |step| match step {
            Step::Enter(name, container) => visitor.enter_module(name, container),
            Step::Exit(name, container) => visitor.exit_module(name, container),
            Step::Param(param) => {
                for_each_rank!(D => param.downcast_ref().inspect(|param| visitor.visit_float::<D>(param)));
                param.downcast_ref().inspect(|flag| visitor.visit_flag(flag));
            }
        });
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.0.change(Change::Map(&mut |step| match step {
            Step::Enter(name, container) => mapper.enter_module(name, container),
            Step::Exit(name, container) => mapper.exit_module(name, container),
            Step::Param(slot) => {
                for_each_rank!(D => replace(slot, |param| mapper.map_float::<D>(param)));
                replace(slot, |flag| mapper.map_flag(flag));
            }
        }))
    }
}

impl Clone for Weights {
    fn clone(&self) -> Self {
        self.0.copy()
    }
}

impl ModuleDisplayDefault for Weights {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&format!("{:?}", self.0)).optional()
    }
}

impl ModuleDisplay for Weights {}
