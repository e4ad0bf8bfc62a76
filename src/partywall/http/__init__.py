"""HTTP: how bytes travel, what each protocol spells them as, and the admin port."""
