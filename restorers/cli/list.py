import inspect
from typing import Any

from restorers.cli import options


def list_all(as_json: options.Json = False) -> None:
    """List the blocks, the presets, and the shipped models and recipes."""
    import attnzoo
    from restorers.configs.reading import RECIPES
    from restorers.models import PRESETS
    from restorers.shipped import MODELS
    from restorers.terminal import print_json

    blocks = [
        {
            "name": block.name,
            "summary": block.summary,
            "aliases": list(block.aliases),
            "paper": block.paper,
            "departures": block.departures,
            "complexity": block.complexity,
            "symmetries": sorted(block.symmetries),
            "options": {k: v for k, v in block.options.items() if v is not inspect.Parameter.empty},
        }
        for block in map(attnzoo.info, attnzoo.names())
    ]
    presets = [{"name": n, "summary": p.summary, "options": p.options} for n, p in PRESETS.items()]
    recipes = [
        {"name": name, "summary": path.read_text("utf-8").partition("\n")[0].lstrip("# ")}
        for name, path in RECIPES.items()
    ]
    models = [  # each is named after the recipe that trained it
        recipe | {"card": str(MODELS[recipe["name"]].with_suffix(".md"))}
        for recipe in recipes
        if recipe["name"] in MODELS
    ]
    sections: dict[str, Any] = {
        "blocks": blocks,
        "presets": presets,
        "models": models,
        "recipes": recipes,
    }
    if as_json:
        print_json(sections)
        return
    width = max(len(entry["name"]) for entries in sections.values() for entry in entries)
    for title, entries in sections.items():
        print(title.capitalize())
        for entry in entries:
            print(f"  {entry.pop('name'):{width}}  {entry.pop('summary')}")
            for key, value in entry.items():
                if value:
                    print(f"  {'':{width}}    {key}: {_in_words(value)}")
        print()


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    return ", ".join(value) if isinstance(value, list) else value
