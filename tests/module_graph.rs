//! Finds cycles among the modules of a crate. A folder counts as one module to those beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::UseTree;
use syn::visit::{self, Visit};

type Names = Vec<String>;
/// The paths that each module mentions.
type Modules = BTreeMap<Names, Vec<Names>>;

#[derive(Default)]
struct Paths(Vec<Names>);

impl Paths {
    fn add(&mut self, start: Names, tree: &UseTree) {
        let with = |name: &syn::Ident| [&start[..], &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add(with(&path.ident), &path.tree),
            UseTree::Group(group) => group.items.iter().for_each(|it| self.add(start.clone(), it)),
            UseTree::Name(name) => self.0.push(with(&name.ident)),
            UseTree::Rename(rename) => self.0.push(with(&rename.ident)),
            UseTree::Glob(_) => self.0.push(start),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add(Names::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.0.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// A module within a file has its tests.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}
}

fn read(path: &Path, module: &Names, modules: &mut Modules) {
    if path.is_file() {
        let mut paths = Paths::default();
        paths.visit_file(&syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap());
        return drop(modules.insert(module.clone(), paths.0));
    }
    for child in fs::read_dir(path).unwrap().map(|it| it.unwrap().path()) {
        match child.file_stem().unwrap().to_str().unwrap() {
            "lib" | "main" | "mod" => read(&child, module, modules),
            name if name.ends_with("tests") || child.extension().is_some_and(|it| it != "rs") => {}
            name => read(&child, &[&module[..], &[name.into()]].concat(), modules),
        }
    }
}

/// The module that defines what `path` names in the module `from`, if that is in this crate.
fn resolve(modules: &Modules, from: &Names, path: &[String]) -> Option<Names> {
    let mut at = from.clone();
    for (step, name) in path.iter().enumerate() {
        let child = [&at[..], std::slice::from_ref(name)].concat();
        match &**name {
            "crate" => at.clear(),
            "super" => drop(at.pop()),
            "self" => {}
            _ if modules.contains_key(&child) => at = child,
            _ if step == 0 => return None,
            _ => {
                let is_import =
                    |it: &&Names| it.last() == Some(name) && (at != *from || *it != path);
                let import = modules[&at].iter().find(is_import);
                return import.map_or(Some(at.clone()), |it| resolve(modules, &at, it));
            }
        }
    }
    Some(at)
}

/// Each import that is part of a cycle.
pub fn cycles(source: &Path) -> Vec<String> {
    let (mut modules, mut edges) = (Modules::new(), BTreeSet::new());
    read(source, &Names::new(), &mut modules);
    for (from, paths) in &modules {
        for to in paths.iter().filter_map(|path| resolve(&modules, from, path)) {
            if let Some(fork) = from.iter().zip(&to).position(|(one, other)| one != other) {
                edges.insert((from[..=fork].join("/"), to[..=fork].join("/")));
            }
        }
    }
    let leads_to = |start: &String, goal: &String| {
        let (mut seen, mut left) = (BTreeSet::new(), vec![start]);
        while let Some(at) = left.pop() {
            left.extend(
                edges.iter().filter(|it| it.0 == *at && seen.insert(&it.1)).map(|it| &it.1),
            );
        }
        seen.contains(goal)
    };
    edges
        .iter()
        .filter(|(from, to)| leads_to(to, from))
        .map(|(from, to)| format!("{from} uses {to}"))
        .collect()
}
