"""DVC project management: creation, upgrades, recovery, and studies."""
