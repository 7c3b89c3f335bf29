"""Models from `model.factory`: their loading, their adaptation and their verification."""
