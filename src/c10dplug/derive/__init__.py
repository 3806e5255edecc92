"""Operations built from the hooks that a plugin does have."""
