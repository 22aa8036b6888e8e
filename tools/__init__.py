"""What people do with a model: reports, goldens, firmware export and the command line."""
