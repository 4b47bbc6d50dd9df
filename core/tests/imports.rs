//! Outside `ffi`, whose C objects point to one another, the framework's modules import one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Each module's imports. A module is named by its path, such as `worker::state`.
type Graph = BTreeMap<String, BTreeSet<String>>;

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let kept = paths.filter(|path| !["ffi", "tests", "model", "lib"].contains(&stem(path)));
    kept.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

fn stem(path: &Path) -> &str {
    path.file_stem().unwrap().to_str().unwrap()
}

fn parent(module: &str) -> &str {
    module.rsplit_once("::").map_or("", |(parent, _)| parent)
}

/// The paths that the `use` items of `module` name, from the crate's root. Its tests do not count.
fn imports(module: &str, text: &str) -> Vec<String> {
    let items = text.split("\nuse ").skip(1).map(|item| item.split(';').next().unwrap());
    let paths = items.filter_map(|item| match item.split_once("::")? {
        ("crate", path) => Some(path.to_owned()),
        ("super", path) => Some(format!("{}::{path}", parent(module))),
        ("self", path) => Some(format!("{module}::{path}")),
        _ => None,
    });
    let expand = |path: String| match path.split_once('{') {
        Some((prefix, list)) => {
            let names = list.split([',', '}']).map(str::trim).filter(|name| !name.is_empty());
            names.map(|name| format!("{prefix}{name}")).collect()
        }
        None => vec![path],
    };
    paths.flat_map(expand).collect()
}

fn graph() -> Graph {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let name = |path: &Path| {
        let relative = path.strip_prefix(&root).unwrap().with_extension("");
        relative.to_str().unwrap().trim_end_matches("/mod").replace('/', "::")
    };
    let read = |path: PathBuf| (name(&path), fs::read_to_string(&path).unwrap());
    let texts: BTreeMap<_, _> = sources(&root).into_iter().map(read).collect();
    let owner = |path: String| {
        let mut module = &*path;
        while !texts.contains_key(module) {
            assert!(
                !module.is_empty(),
                "import `{path}` from its module, not from the crate's root"
            );
            module = parent(module);
        }
        module.to_owned()
    };
    let edges = |(module, text): (&String, &String)| {
        (module.clone(), imports(module, text).into_iter().map(owner).collect())
    };
    texts.iter().map(edges).collect()
}

/// What is left once the modules that import nothing else have been taken away, again and again.
fn circles(mut graph: Graph) -> Graph {
    let is_leaf = |graph: &Graph, module: &String| {
        graph[module].iter().all(|other| other == module || !graph.contains_key(other))
    };
    while let Some(leaf) = graph.keys().find(|module| is_leaf(&graph, module)).cloned() {
        graph.remove(&leaf);
    }
    graph
}

#[test]
fn no_files_import_each_other() {
    assert_eq!(circles(graph()), Graph::new());
}

#[test]
fn no_folders_import_each_other() {
    let top = |module: &str| module.split("::").next().unwrap().to_owned();
    let mut folders = Graph::new();
    for (module, imports) in graph() {
        folders.entry(top(&module)).or_default().extend(imports.iter().map(|other| top(other)));
    }
    assert!(folders["worker"].contains("endpoint"), "the imports were not read");
    assert_eq!(circles(folders), Graph::new());
}
