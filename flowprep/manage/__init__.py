"""Managing a store: `ls`, `remove` and `copy`. docs/stores.md describes them."""
