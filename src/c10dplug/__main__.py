from c10dplug.cli import main

raise SystemExit(main())
