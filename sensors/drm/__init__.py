"""AMD and Intel cards, from the files of their Linux drivers."""
